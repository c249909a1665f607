"""What goes around a backbone to make a whole model: scaling, encoders and readouts."""
