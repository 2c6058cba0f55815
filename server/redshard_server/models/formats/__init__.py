"""Readers of stored weights, and their repacking into the layouts that the kernels take."""
