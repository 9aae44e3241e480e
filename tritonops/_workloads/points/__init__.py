"""Point clouds: voxels and neighbourhoods."""
