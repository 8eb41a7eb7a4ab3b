"""Datasets, models and helpers that several test modules share."""
