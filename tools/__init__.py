"""Programs that develop tritonops. The wheel has none of them."""
