"""Norms, activations, rope, losses, sampling and optimiser steps."""
