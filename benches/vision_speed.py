"""Compare the CPU time of the default method with a timm baseline, from image files to labels.

python benches/vision_speed.py DATA

The baseline is a logistic regression on the class token and mean patch token of the default
backbone. It runs at increasing image sizes until it is as accurate as the default method.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision import transforms
from vision_pairs import PAIRS, FileSplit, extract_archives, split_pair

from mtl import vision
from mtl.vision.backbone import DEFAULT_TRANSFORMER
from mtl.vision.datasets import ClassFiles
from mtl.vision.hub import limit_hub_timeouts

BATCH_SIZE = 32


class TimedAccuracy(NamedTuple):
    seconds: float
    mean_accuracy: float


def run_default_method(files: FileSplit) -> list[float]:
    scores = vision.fit(files.training, device="cpu").evaluate(files.test)
    return [score.accuracy for score in scores.values()]


@torch.inference_mode()
def run_timm_baseline(backbone: str, size: int, files: FileSplit) -> list[float]:
    model = timm.create_model(backbone, pretrained=True, img_size=size).eval()
    transform = transforms.Compose(
        [
            transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )

    def extract_features_and_labels(class_files: ClassFiles) -> tuple[np.ndarray, list[str]]:
        paths = [path for class_paths in class_files.values() for path in class_paths]
        features = []
        for start in range(0, len(paths), BATCH_SIZE):
            batch_paths = paths[start : start + BATCH_SIZE]
            images = [transform(Image.open(path).convert("RGB")) for path in batch_paths]
            tokens = model.forward_features(torch.stack(images))
            features.append(
                torch.cat([tokens[:, 0], tokens[:, model.num_prefix_tokens :].mean(1)], 1)
            )
        labels = [label for label, class_paths in class_files.items() for _ in class_paths]
        return torch.cat(features).numpy(), labels

    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    accuracies = []
    for task_name, test_files in files.test.items():
        classifier.fit(*extract_features_and_labels(files.training[task_name]))
        accuracies.append(classifier.score(*extract_features_and_labels(test_files)))
    return accuracies


def time_method(name: str, run_method: Callable[[], list[float]]) -> TimedAccuracy:
    start_time = time.perf_counter()
    accuracies = run_method()
    seconds, mean = time.perf_counter() - start_time, statistics.mean(accuracies)
    print(f"{name}: {seconds:.1f} s, accuracy {mean:.3f} {np.round(accuracies, 3)}", flush=True)
    return TimedAccuracy(seconds, mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of zip files")
    parser.add_argument("--pair", default="few", choices=PAIRS)
    parser.add_argument("--backbone", default=DEFAULT_TRANSFORMER, help="the baseline's backbone")
    parser.add_argument("--sizes", nargs="+", default=[112, 126, 140, 168, 224], type=int)
    args = parser.parse_args()

    with limit_hub_timeouts(), extract_archives(args.data) as root:
        # Download the weights first, so that neither timing includes the download.
        for name in {args.backbone, DEFAULT_TRANSFORMER}:
            timm.create_model(name, pretrained=True)
        print(f"{torch.get_num_threads()} threads")
        files = split_pair(root, args.pair)
        default = time_method("default", partial(run_default_method, files))
        for size in args.sizes:
            run_baseline = partial(run_timm_baseline, args.backbone, size, files)
            baseline = time_method(f"timm at {size}", run_baseline)
            speedup = baseline.seconds / default.seconds
            print(f"the default is {speedup:.2f} times as fast", flush=True)
            if baseline.mean_accuracy >= default.mean_accuracy:
                return
        print("no baseline was as accurate")


if __name__ == "__main__":
    main()
