from tritonops.testing.table import Entry

ENTRIES: tuple[Entry, ...] = ()
