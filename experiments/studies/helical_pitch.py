"""Which helical pitch best shows a small lesion at a fixed CTDIvol?"""

import jax.numpy as jnp
import numpy as np

import diffho as dh

from .report import Gain, Report, Scores, panels, positions_in_disc

FEED, MAS = "geometry.table_feed", "measurement.mas"
CTDI, MAX_MAS_PER_TURN = 10.0, 170.0
TURNS, VIEWS_PER_TURN, ROWS, ROW_WIDTH = 8, 48, 8, 2.5
BEAM = ROWS * ROW_WIDTH
# Each reading stands for this many of a scanner with 1,152 views a turn and bins of 0.7 × 0.6 mm.
READINGS = 24 * 4 * 4


def start() -> dh.Study:
    """The abdomen preset's tube, bowtie, grid and body, with a 20 mm beam at a pitch of 1."""
    geometry = dh.ConeBeam(
        595,
        1085.6,
        angles=2 * np.pi * np.arange(TURNS * VIEWS_PER_TURN) / VIEWS_PER_TURN,
        table_feed=BEAM,
        detector="arc",
        num_bins=136,
        bin_size=5.14,
        num_rows=ROWS,
        row_size=ROW_WIDTH * 1085.6 / 595,
        subsamples=1,
    )
    return dh.presets.abdomen().replace(
        {
            "geometry": geometry,
            "measurement.detector.electronic_noise": 200 * np.sqrt(READINGS),
            "measurement.num_energies": 6,
            "measurement.water_correction": False,
            "task.signal": dh.Gaussian(6.0, hounsfield=-10.0),
            "reconstruction": dh.HelicalFBP(dh.Hann(1.0)),
            "roi": dh.ROI((6, 6, 5), pixel_size=2.8),
        }
    )


def places(count: int, seed: int) -> np.ndarray:
    """In the liver, at heights that meet the helix in any phase."""
    heights = np.random.default_rng(seed).uniform(-12, 12, (count, 1))
    return np.hstack([positions_in_disc((-65, 15), 40, count, seed), heights])


def run(quick: bool = False) -> Report:
    pitches = np.array([0.5, 1.0, 1.4] if quick else [0.5, 0.6, 0.75, 0.9, 1.0, 1.1, 1.25, 1.4])
    training, held_out = places(2 if quick else 4, 0), places(4 if quick else 12, 1)
    study = dh.FixedDose(ctdi=CTDI)(start())
    # At one CTDIvol the mAs are proportional to the pitch, until the tube can give no more.
    per_mm = float(study.get(MAS)) / BEAM
    limits = {"any mAs": 1e6, f"at most {MAX_MAS_PER_TURN:g} mAs a turn": TURNS * MAX_MAS_PER_TURN}

    def snr_squared(member: dh.Study) -> object:
        mas = jnp.minimum(per_mm * member.get(FEED), member.get(MAS))
        return dh.snr_squared(member.replace({MAS: mas}))

    axes = {
        MAS: [*limits.values()],
        FEED: pitches * BEAM,
        "task.position": np.r_[training, held_out],
    }
    table = np.asarray(dh.mean_over(snr_squared, axes).values(study))
    figure, ax = panels(1)
    gains, values = [], {"pitch": pitches}
    for name, rows in zip(limits, table, strict=True):
        found = [Scores(*np.split(row, [len(training)])) for row in rows]
        best, usual = np.argmax([x.training.mean() for x in found]), found[list(pitches).index(1)]
        gains.append(Gain.of(f"pitch {pitches[best]:g} over 1, with {name}", usual, found[best]))
        curve = [x.held_out.mean() / usual.held_out.mean() for x in found]
        values[f"held-out SNR² over that at pitch 1, with {name}"] = curve
        ax.plot(pitches, curve, ".-", label=name)
    slow = study.replace({FEED: BEAM / 2, MAS: per_mm * BEAM / 2})
    values["mAs a turn at pitch 1, and CTDIvol at 0.5"] = [study.get(MAS) / TURNS, dh.ctdi(slow)]
    ax.set(xlabel="pitch", ylabel="SNR² ÷ that at a pitch of 1")
    ax.legend()
    return Report(gains, {}, values, figure)
