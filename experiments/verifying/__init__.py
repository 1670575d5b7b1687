"""Honest and faulty training code, on which `verify` is measured."""
