"""Figures 1 to 10 of Sanchez, Sidky and Pan, J. Med. Imaging 1(3), 031010 (2014)."""
