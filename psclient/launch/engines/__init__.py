"""The engines that start tasks: this machine, Ray and YARN. `base.py` has their interface."""
