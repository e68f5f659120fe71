"""The families of cases. Each module draws one feature's arguments, and gives their reference."""
