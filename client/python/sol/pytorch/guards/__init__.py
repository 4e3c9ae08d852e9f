"""What a recording assumes about a call's arguments, its results and the model's state."""
