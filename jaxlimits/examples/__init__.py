"""Bundled models. Their numbers are invented and describe no experiment."""
