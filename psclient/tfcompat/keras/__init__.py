"""The insides of Keras 3's layers, optimizers, seeds and variables."""
