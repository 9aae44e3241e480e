"""The public functions, one module per family: signatures, argument checks and operator declarations."""
