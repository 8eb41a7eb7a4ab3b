"""Matching of class names across tasks, so that a task can train on other tasks' images."""

import re
from collections import Counter
from collections.abc import Sequence

from mtl.vision.methods.network import Task

NO_MATCH = -1


class ClassMatcher:
    """Matches the classes of different tasks by name, ignoring case and separators.

    `Back_Pack` matches `backpack`. If two classes of one task have the same normalised name, that
    name is matched exactly in all tasks.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        ambiguous_keys = {
            key
            for task in tasks
            for key, class_count in Counter(map(_normalize_class_name, task.classes)).items()
            if class_count > 1
        }

        def compute_key(class_name: str) -> str:
            key = _normalize_class_name(class_name)
            return class_name if key in ambiguous_keys else key

        self._task_keys = [[*map(compute_key, task.classes)] for task in tasks]
        self._image_counts: Counter[str] = Counter()
        for keys, task in zip(self._task_keys, tasks, strict=True):
            self._image_counts.update(dict(zip(keys, task.counts, strict=True)))

    def count_images(self, task_index: int) -> int:
        """Return the number of images, over all tasks, of the classes of task `task_index`."""
        return sum(self._image_counts[key] for key in self._task_keys[task_index])

    def build_label_maps(self, task_index: int) -> dict[int, list[int]]:
        """Return a label map for each other task that has a class in common with `task_index`.

        A label map gives, for each class of the other task, its index in `task_index` or NO_MATCH.
        """
        class_indices = {key: index for index, key in enumerate(self._task_keys[task_index])}
        return {
            other_index: [class_indices.get(key, NO_MATCH) for key in keys]
            for other_index, keys in enumerate(self._task_keys)
            if other_index != task_index and not class_indices.keys().isdisjoint(keys)
        }


def _normalize_class_name(name: str) -> str:
    # Only a separator after a letter is removed, so "1-2" differs from "12" and "-1" from "1".
    return re.sub(r"(?<=[^\W\d_])[ _-](?=\w)", "", name.casefold())
