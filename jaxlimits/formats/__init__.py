"""Readers that turn pyhf workspaces and Combine datacards into models."""
