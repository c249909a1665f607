"""Any source as a model needs it: checked, matched to a checkpoint, and measured for scaling."""
