"""Running attention, merges and meshes on the arrays' own memory, unseen by any framework."""
