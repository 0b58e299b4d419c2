"""What a run keeps: its folder, its status and its checkpoints, and the boards that show them."""
