"""A user's script: keras_script.py PACKAGE [NAME=VALUE ...]. It prints every bit of what it computes."""

import hashlib
import importlib
import sys

import numpy as np

keras = importlib.import_module(sys.argv[1])
options = dict(word.split("=") for word in sys.argv[2:])
L, random = keras.layers, np.random.RandomState(0)
x, y = random.randint(20, size=(10, 6)), random.randint(3, size=10)

keras.utils.set_random_seed(0)
keras.Sequential([
    keras.Input((6,), dtype="int32"),
    L.Embedding(20, 4, mask_zero=True, name="embed"),
    L.GlobalAveragePooling1D(name="mean"),
    L.BatchNormalization(name="norm"),
    L.Dropout(0.3, name="drop"),
    L.Dense(3, activation="softmax", name="head"),
]).save("model.keras")  # fmt: skip
model = keras.models.load_model("model.keras")
results = [model.predict(x, verbose=0)]
model.compile(
    keras.optimizers.Adam(float(options.get("lr", 0.01))), "sparse_categorical_crossentropy", metrics=["acc"]
)
results += model.fit(x, y, batch_size=4, verbose=0).history.values()
results += [model.evaluate(x, y, verbose=0), *model.get_weights()]
print(hashlib.sha256(b"".join(np.array(result).tobytes() for result in results)).hexdigest())
