"""Boxes, regions, images and convolutions."""
