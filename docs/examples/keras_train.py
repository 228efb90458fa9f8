import keras
from reviews import encoded, vocabulary

keras.utils.set_random_seed(0)
model = keras.Sequential([
    keras.Input((10,), dtype="int32"),
    keras.layers.Embedding(len(vocabulary()), 16, name="embed"),
    keras.layers.Bidirectional(keras.layers.LSTM(16), name="bilstm"),
    keras.layers.Dense(1, activation="sigmoid", name="head"),
])  # fmt: skip
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
model.fit(*encoded(512, seed=0), epochs=3, verbose=0)
model.save("model.keras")
