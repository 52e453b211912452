"""Monte Carlo photon transport, which serves every dose and the scatter at the detector."""
