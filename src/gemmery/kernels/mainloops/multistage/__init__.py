"""The mma and simt mainloops. They share a pipeline in which every warp both loads and multiplies."""
