"""Chat data for SFT: the formats of rows, chat templates and the loss mask."""
