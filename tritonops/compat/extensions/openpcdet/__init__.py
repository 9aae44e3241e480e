"""OpenPCDet's compiled modules. MMCV took several from there, so those are its entry points in another order."""
