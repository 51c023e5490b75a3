"""The engines that start tasks: this machine, Ray and YARN. `Engine` is their interface."""
