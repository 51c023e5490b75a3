"""Making Keras 3's optimizers update on the ps tasks, by parts and by rows. It imports Keras."""
