"""Having Keras 3's optimizers update stored variables in the store. It imports Keras."""
