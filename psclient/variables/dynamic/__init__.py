"""Tables that give a row to each id that training meets, built from TensorFlow's stock kernels."""
