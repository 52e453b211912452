// The energy that an elliptic cylinder in vacuum absorbs from a fan of photons, for dose.py.
//
// Reads, in mm, keV and g/cm3:
//   threads photons material density radius_x radius_y length
//   source_to_axis beam_width beam_height views
//   the number of slabs, then each one's lowest and highest z
//   the number of energies, then each one and its weight
// The source is an isotropic point, collimated to beam_width x beam_height at the axis.
// Prints "RESULT", the seconds, and each slab's keV per photon with its standard error.
//
// It is kept lean: one solid, photon processes only, no secondaries, many photons in an event.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <mutex>
#include <vector>

#include <G4Box.hh>
#include <G4ComptonScattering.hh>
#include <G4Electron.hh>
#include <G4EllipticalTube.hh>
#include <G4EmParameters.hh>
#include <G4Event.hh>
#include <G4Gamma.hh>
#include <G4LivermoreComptonModel.hh>
#include <G4LivermorePhotoElectricModel.hh>
#include <G4LogicalVolume.hh>
#include <G4MTRunManager.hh>
#include <G4NistManager.hh>
#include <G4PVPlacement.hh>
#include <G4PhotoElectricEffect.hh>
#include <G4Positron.hh>
#include <G4Proton.hh>
#include <G4RayleighScattering.hh>
#include <G4Step.hh>
#include <G4SystemOfUnits.hh>
#include <G4Tubs.hh>
#include <G4UserRunAction.hh>
#include <G4UserSteppingAction.hh>
#include <G4VUserActionInitialization.hh>
#include <G4VUserDetectorConstruction.hh>
#include <G4VUserPhysicsList.hh>
#include <G4VUserPrimaryGeneratorAction.hh>
#include <Randomize.hh>

constexpr int kPhotonsPerEvent = 100;

struct Slab {
  double low, high;
  double history = 0, sum = 0, squares = 0;
};

struct Problem {
  int threads, views;
  long photons;
  std::string material;
  double density, radius_x, radius_y, length, source_to_axis, beam_width, beam_height;
  std::vector<Slab> slabs;
  std::vector<double> energies, cumulative;
} problem;

std::vector<Slab> totals;
std::mutex totals_lock;

bool ReadProblem(std::istream& in) {
  auto& p = problem;
  int count = 0;
  in >> p.threads >> p.photons >> p.material >> p.density >> p.radius_x >> p.radius_y >> p.length;
  in >> p.source_to_axis >> p.beam_width >> p.beam_height >> p.views >> count;
  p.slabs.resize(count);
  for (auto& slab : p.slabs) in >> slab.low >> slab.high;
  in >> count;
  for (double energy, weight, sum = 0; count-- > 0 && in >> energy >> weight;) {
    p.energies.push_back(energy * keV);
    p.cumulative.push_back(sum += weight);
  }
  return in && !p.energies.empty();
}

struct Phantom : G4VUserDetectorConstruction {
  G4VPhysicalVolume* Construct() override {
    const auto& p = problem;
    auto* nist = G4NistManager::Instance();
    auto* matter = nist->BuildMaterialWithNewDensity("body", p.material, p.density * g / cm3);
    const double half = p.source_to_axis + p.length;
    auto* world = new G4LogicalVolume(new G4Box("world", half, half, half),
                                      nist->FindOrBuildMaterial("G4_Galactic"), "world");
    G4VSolid* solid;
    if (p.radius_x == p.radius_y) {
      solid = new G4Tubs("body", 0, p.radius_x, p.length / 2, 0, CLHEP::twopi);
    } else {
      solid = new G4EllipticalTube("body", p.radius_x, p.radius_y, p.length / 2);
    }
    auto* body = new G4LogicalVolume(solid, matter, "body");
    new G4PVPlacement(nullptr, {}, body, "body", world, false, 0);
    return new G4PVPlacement(nullptr, {}, world, "world", nullptr, false, 0);
  }
};

struct Physics : G4VUserPhysicsList {
  Physics() {
    // No electron reaches so high a cut, so each gives up its energy where it is made.
    SetDefaultCutValue(1 * m);
    auto* parameters = G4EmParameters::Instance();
    parameters->SetApplyCuts(true);
    parameters->SetFluo(false);
    parameters->SetVerbose(0);
  }

  void ConstructParticle() override {
    G4Gamma::Definition();
    G4Electron::Definition();
    G4Positron::Definition();
    G4Proton::Definition();
  }

  void ConstructProcess() override {
    AddTransportation();
    auto* photoelectric = new G4PhotoElectricEffect;
    photoelectric->SetEmModel(new G4LivermorePhotoElectricModel);
    auto* incoherent = new G4ComptonScattering;
    incoherent->SetEmModel(new G4LivermoreComptonModel);
    RegisterProcess(photoelectric, G4Gamma::Definition());
    RegisterProcess(incoherent, G4Gamma::Definition());
    // Livermore's model is this one's default.
    RegisterProcess(new G4RayleighScattering, G4Gamma::Definition());
  }
};

struct Source : G4VUserPrimaryGeneratorAction {
  static G4ThreeVector Direction() {
    const auto& p = problem;
    while (true) {
      const G4ThreeVector reach(-p.source_to_axis, (G4UniformRand() - 0.5) * p.beam_width,
                                (G4UniformRand() - 0.5) * p.beam_height);
      // A piece of the plane takes up a solid angle in proportion to the cosine cubed.
      const double cosine = p.source_to_axis / reach.mag();
      if (G4UniformRand() < cosine * cosine * cosine) return reach.unit();
    }
  }

  void GeneratePrimaries(G4Event* event) override {
    const auto& p = problem;
    for (int i = 0; i < kPhotonsPerEvent; ++i) {
      const double angle = CLHEP::twopi * std::floor(G4UniformRand() * p.views) / p.views;
      const auto line = std::lower_bound(p.cumulative.begin(), p.cumulative.end(),
                                         G4UniformRand() * p.cumulative.back());
      auto* photon = new G4PrimaryParticle(G4Gamma::Definition());
      photon->SetKineticEnergy(p.energies[line - p.cumulative.begin()]);
      photon->SetMomentumDirection(Direction().rotateZ(angle));
      auto* vertex = new G4PrimaryVertex(G4ThreeVector(p.source_to_axis, 0, 0).rotateZ(angle), 0);
      vertex->SetPrimary(photon);
      event->AddPrimaryVertex(vertex);
    }
  }
};

struct Tally : G4UserSteppingAction {
  std::vector<Slab> slabs = problem.slabs;

  void UserSteppingAction(const G4Step* step) override {
    const double deposit = step->GetTotalEnergyDeposit() / keV;
    const double z = step->GetPostStepPoint()->GetPosition().z();
    const bool is_last = step->GetTrack()->GetTrackStatus() != fAlive;
    for (auto& slab : slabs) {
      if (slab.low <= z && z < slab.high) slab.history += deposit;
      if (!is_last) continue;
      slab.sum += slab.history;
      slab.squares += slab.history * slab.history;
      slab.history = 0;
    }
  }
};

struct Merge : G4UserRunAction {
  Tally* tally;
  explicit Merge(Tally* tally) : tally(tally) {}

  void EndOfRunAction(const G4Run*) override {
    std::lock_guard guard(totals_lock);
    for (size_t i = 0; i < totals.size(); ++i) {
      totals[i].sum += tally->slabs[i].sum;
      totals[i].squares += tally->slabs[i].squares;
    }
    tally->slabs = problem.slabs;
  }
};

struct Actions : G4VUserActionInitialization {
  void Build() const override {
    auto* tally = new Tally;
    SetUserAction(new Source);
    SetUserAction(tally);
    SetUserAction(new Merge(tally));
  }
};

int main() {
  if (!ReadProblem(std::cin)) {
    std::cerr << "The input is incomplete. The top of main.cc lists what is read.\n";
    return 1;
  }
  G4MTRunManager manager;
  manager.SetNumberOfThreads(problem.threads);
  manager.SetUserInitialization(new Phantom);
  manager.SetUserInitialization(new Physics);
  manager.SetUserInitialization(new Actions);
  manager.Initialize();
  // A first run builds the tables and starts the threads.
  manager.BeamOn(100 * problem.threads);

  totals = problem.slabs;
  const int events = problem.photons / kPhotonsPerEvent;
  const auto start = std::chrono::steady_clock::now();
  manager.BeamOn(events);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

  const double n = double(events) * kPhotonsPerEvent;
  std::cout << "RESULT " << seconds.count();
  for (const auto& slab : totals) {
    const double mean = slab.sum / n;
    std::cout << ' ' << mean << ' ' << std::sqrt((slab.squares / n - mean * mean) / (n - 1));
  }
  std::cout << std::endl;
}
