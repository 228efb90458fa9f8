"""One model in two forms, as in two versions of its library, or with independent calls in another order."""
