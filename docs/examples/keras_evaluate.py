import keras
from reviews import encoded

ids, labels = encoded(200, seed=1)
scores = keras.models.load_model("model.keras").predict(ids, batch_size=200, verbose=0)[:, 0]
print(f"accuracy {((scores > 0.5) == labels).mean():.0%}")
