"""POSEC (Zhang, Yu and Zhou 2018): base policies, blended by what a few calibration actions reveal."""
