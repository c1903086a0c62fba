"""Calculations that need many limits, or the derivatives of one."""
