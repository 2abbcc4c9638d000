"""The model as a value: its parameters, design and row likelihood."""
