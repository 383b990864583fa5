"""The chips, the user's settings, and what follows when a call breaks a chip's rule."""
