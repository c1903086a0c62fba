"""Posteriors as weighted nuisance points, with the signal integrated out at each."""
