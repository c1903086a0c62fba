"""Priors on nuisance parameters and on the signal."""
