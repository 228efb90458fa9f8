"""Records a script that runs Keras models by itself."""
