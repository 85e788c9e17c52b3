"""Text: the words that distinguish the docstrings of Python's networking and numeric modules.

python examples/docstring_text.py [OUTPUT_DIRECTORY]
"""

import importlib
import inspect

import matplotlib.pyplot as plt
from figures import save_figure
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import widemargin

TOPICS = {
    "networks": "socket socketserver ftplib smtplib poplib imaplib http.client http.server",
    "numbers": "math cmath statistics decimal fractions random numbers",
}

topic_by_docstring = {}
for topic, modules in TOPICS.items():
    for module in map(importlib.import_module, modules.split()):
        members = [
            v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__
        ]
        methods = [
            m for v in members if inspect.isclass(v) for m in vars(v).values() if callable(m)
        ]
        topic_by_docstring |= {
            member.__doc__: topic for member in members + methods if member.__doc__
        }

X_train, X_test, y_train, y_test = train_test_split(
    list(topic_by_docstring), list(topic_by_docstring.values()), random_state=0
)
model = make_pipeline(TfidfVectorizer(stop_words="english"), widemargin.LinearSVC())
print(f"accuracy {model.fit(X_train, y_train).score(X_test, y_test):.3f}")

explanation = widemargin.explain(model, ["Send the square root of the port number to the server."])
print(explanation)
widemargin.plot.contributions(explanation, row=0)
plt.gcf().set_size_inches(5.6, 2.8)
save_figure("words")
