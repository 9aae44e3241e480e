"""What every operator stands on: the wrapper, routing, the NumPy bridge, argument checks, types and output shapes."""
