"""Neighbourhood components analysis: fits a distance under which the neighbours predict the targets."""
