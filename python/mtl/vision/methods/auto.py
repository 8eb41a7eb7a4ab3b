"""The default method: learned masks over frozen features, and a closed-form classifier.

The auxiliary network runs once per image. Each task pools the feature maps with its masks and
gates, and classifies the result by kernel ridge regression on its training images and on other
tasks' images of the same classes. The masks and gates are trained on the leave-one-out predictions
of that regression, so they minimise an estimate of the generalisation error.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtl.pickle_migration import add_aliases
from mtl.vision.backbone import MIN_IMAGE_SIZE, FrozenBackbone
from mtl.vision.methods import ridge
from mtl.vision.methods.class_matching import NO_MATCH, ClassMatcher
from mtl.vision.methods.feature_masks import (
    GRID_SIZE,
    FeatureSelector,
    compute_cell_means,
    compute_cell_weights,
)
from mtl.vision.methods.network import LabelledInputs, Network, NetworkSpec, TrainingSchedule

MAX_ANCHOR_COUNT = 2048
# The side of the centre crop before and after resizing, as fractions of the image size.
_CROP_FRACTION = 2 / 3
_RESIZED_CROP_FRACTION = 6 / 7
_BLOCK_ROW_COUNT = 1024
_CORRELATION_LOGIT_STD = 1.5

add_aliases(__name__)


class _RegressionData(NamedTuple):
    """The pooled features of a task's images, followed by those borrowed from other tasks."""

    features: Tensor
    labels: Tensor
    source_task_indices: Tensor


class _KernelClassifier(nn.Module):
    """The fitted state of one task, whose class scores are `kernel(image, anchors) @ weights`.

    `centre` and `spread` are the mean and standard deviation that standardise the features.
    """

    centre: Tensor
    spread: Tensor
    anchors: Tensor
    weights: Tensor

    def __init__(self, feature_count: int, anchor_count: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("spread", torch.ones(feature_count))
        self.register_buffer("anchors", torch.zeros(anchor_count, feature_count))
        self.register_buffer("weights", torch.zeros(anchor_count, class_count))


class AutoNetwork(Network):
    """A frozen backbone, followed by a feature selector and a kernel classifier for each task."""

    default_schedule = TrainingSchedule(
        epoch_count=1, min_step_count=40, batch_size=256, learning_rate=0.15, halving_epochs=None
    )
    has_shared_parameters = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        task_count, channel_counts = len(self.tasks), self.backbone.channel_counts
        self.auxiliary = FrozenBackbone(spec.create_pretrained_stages())
        self.selection = FeatureSelector(
            channel_counts, task_count, has_class_token=self.backbone.class_token
        )
        # Entry (i, j) is the logit of the correlation that task i assigns to the matching classes
        # of task j, in prior standard deviations.
        self.trust = nn.Parameter(torch.zeros(task_count, task_count))
        self.class_matcher = ClassMatcher(self.tasks)
        self.classifiers = [
            _KernelClassifier(
                feature_count=sum(channel_counts),
                anchor_count=min(self.class_matcher.count_images(task_index), MAX_ANCHOR_COUNT),
                class_count=len(task.classes),
            )
            for task_index, task in enumerate(self.tasks)
        ]
        self.add_module("fitted", nn.ModuleList(self.classifiers))

    def encode_images(self, images: Tensor) -> Tensor:
        """Return features of shape (images, cells, channels), weighted towards the foreground.

        A transformer weights its patches by attention. For a convolutional backbone, the features
        of an enlarged centre crop are added instead.
        """
        normalized = self.backbone.normalize_images(images)
        if not self.backbone.chained:
            return compute_cell_means(self.auxiliary(normalized, weight_by_attention=True))
        size = self.backbone.size
        margin = round(size * (1 - _CROP_FRACTION) / 2)
        crop = normalized[..., margin : size - margin, margin : size - margin]
        crop_size = max(round(size * _RESIZED_CROP_FRACTION), MIN_IMAGE_SIZE)
        crop = functional.interpolate(crop, crop_size, mode="bilinear")
        image_features = compute_cell_means(self.auxiliary(normalized))
        return image_features + compute_cell_means(self.auxiliary(crop))

    def forward(self, inputs: Tensor, task_index: int) -> Tensor:
        transform = self.selection.compute_transform(task_index)
        classifier = self.classifiers[task_index]
        embeddings = transform.embed_features(
            transform.pool_cells(inputs), classifier.centre, classifier.spread
        )
        kernel = ridge.compute_gaussian_kernel(embeddings, classifier.anchors, transform.gamma)
        return transform.logit_scale * kernel @ classifier.weights

    def compute_step_losses(self, batches: Sequence[LabelledInputs]) -> list[Tensor]:
        return [
            self._compute_leave_one_out_loss(task_index, batches)
            for task_index in range(len(batches))
        ]

    def _compute_leave_one_out_loss(
        self, task_index: int, batches: Sequence[LabelledInputs]
    ) -> Tensor:
        """Return the mean cross-entropy of each image, as predicted from the rest of the batch."""
        transform = self.selection.compute_transform(task_index)
        image_count = len(batches[task_index].labels)
        features, labels, source_task_indices = self._collect_regression_data(
            task_index, batches, self.default_schedule.batch_size
        )
        embeddings = transform.embed_features(features, *transform.compute_mean_and_std(features))
        kernel = ridge.compute_gaussian_kernel(embeddings, embeddings, transform.gamma)
        targets = functional.one_hot(labels, len(self.tasks[task_index].classes)).float()
        correlations = self._compute_task_correlations(task_index)
        scores = ridge.predict_leave_one_out(
            kernel * correlations[source_task_indices][:, source_task_indices],
            targets,
            transform.ridge_penalty,
        )
        losses = functional.cross_entropy(
            transform.logit_scale * scores[:image_count], labels[:image_count], reduction="none"
        )
        # The only image of a class cannot be predicted from the other images.
        is_predictable = targets.sum(0)[labels[:image_count]] > 1
        return (losses * is_predictable).sum() / is_predictable.sum().clamp_min(1)

    def _compute_task_correlations(self, task_index: int) -> Tensor:
        """Return the (tasks, tasks) correlations of class scores in one task's regression."""
        is_diagonal = torch.eye(len(self.tasks), dtype=torch.bool, device=self.device)
        loadings = torch.where(
            is_diagonal[task_index], 1, (_CORRELATION_LOGIT_STD * self.trust[task_index]).sigmoid()
        )
        return torch.where(is_diagonal, 1, loadings.outer(loadings))

    def compute_penalty(self) -> Tensor:
        squared_norm = self.selection.compute_squared_norm() + self.trust.square().sum()
        return squared_norm / 2 * len(self.tasks) / self.training_image_count

    def finalize_training(self, datasets: Sequence[LabelledInputs]) -> None:
        for task_index in range(len(self.tasks)):
            self._fit_classifier(task_index, self._collect_regression_data(task_index, datasets))

    def _fit_classifier(self, task_index: int, regression_data: _RegressionData) -> None:
        transform = self.selection.compute_transform(task_index)
        classifier = self.classifiers[task_index]
        features, labels, source_task_indices = regression_data
        classifier.centre, classifier.spread = transform.compute_mean_and_std(features)
        embeddings = transform.embed_features(features, classifier.centre, classifier.spread)
        row_order = _interleave_classes(labels.cpu(), (source_task_indices != task_index).cpu())
        anchor_indices = row_order[: len(classifier.anchors)]
        classifier.anchors = embeddings[anchor_indices]
        task_correlations = self._compute_task_correlations(task_index)
        anchor_correlations = task_correlations[:, source_task_indices[anchor_indices]]

        def compute_kernel(row_indices: Tensor) -> Tensor:
            similarities = ridge.compute_gaussian_kernel(
                embeddings[row_indices], classifier.anchors, transform.gamma
            )
            return similarities * anchor_correlations[source_task_indices[row_indices]]

        class_count = classifier.weights.shape[1]
        blocks = (
            ridge.KernelBlock(
                compute_kernel(row_indices), functional.one_hot(labels[row_indices], class_count)
            )
            for row_indices in torch.split(torch.arange(len(labels)), _BLOCK_ROW_COUNT)
        )
        weights = ridge.solve_weights(
            compute_kernel(anchor_indices), blocks, transform.ridge_penalty
        )
        classifier.weights.copy_(weights * anchor_correlations[task_index, :, None])

    def _collect_regression_data(
        self,
        task_index: int,
        datasets: Sequence[LabelledInputs],
        max_borrowed_count: int | None = None,
    ) -> _RegressionData:
        """Pool the task's images, and about `max_borrowed_count` or all matching ones of others."""
        transform = self.selection.compute_transform(task_index)
        label_maps = self.class_matcher.build_label_maps(task_index)
        blocks = []
        for source_index in (task_index, *label_maps):
            inputs, labels = datasets[source_index]
            row_indices = torch.arange(len(labels), device=labels.device)
            if source_index != task_index:
                labels = labels.new_tensor(label_maps[source_index])[labels]
                row_limit = max_borrowed_count and math.ceil(max_borrowed_count / len(label_maps))
                row_indices = row_indices[labels != NO_MATCH][:row_limit]
            for block_indices in torch.split(row_indices, _BLOCK_ROW_COUNT):
                features = transform.pool_cells(inputs[block_indices].to(self.device))
                source_indices = torch.full_like(block_indices, source_index)
                blocks.append(_RegressionData(features, labels[block_indices], source_indices))
        return _RegressionData(
            *(torch.cat(field_blocks).to(self.device) for field_blocks in zip(*blocks, strict=True))
        )

    def get_shared_parameters(self) -> list[nn.Parameter]:
        return [self.selection.common]

    def count_parameters(self, *, trainable_only: bool) -> int:
        buffer_size = sum(
            buffer.numel() for classifier in self.classifiers for buffer in classifier.buffers()
        )
        return super().count_parameters(trainable_only=trainable_only) + buffer_size

    def compute_masks(self, task_index: int) -> list[Tensor]:
        transform = self.selection.compute_transform(task_index)
        masks = list(transform.masks.view(-1, GRID_SIZE, GRID_SIZE))
        # The class token has the same value in every cell, so its mask has no effect.
        return masks[:-1] if self.backbone.class_token else masks

    def compute_image_masks(self, image: Tensor, task_index: int) -> list[Tensor]:
        *early_masks, last_mask = self.compute_masks(task_index)
        attention = self.auxiliary.compute_attention(self.backbone.normalize_images(image))
        if attention is not None:
            row_weights, column_weights = (
                compute_cell_weights(length).to(last_mask) for length in attention.shape[2:]
            )
            last_mask = row_weights @ last_mask @ column_weights.T * attention[0, 0]
        return [*early_masks, last_mask]


def _interleave_classes(labels: Tensor, is_borrowed: Tensor) -> Tensor:
    """Return shuffled row indices in round-robin class order, with borrowed rows last per class."""
    order = (2 * labels + is_borrowed + torch.rand(len(labels), dtype=torch.float64)).argsort()
    sorted_labels = labels[order]
    rank_in_class = torch.arange(len(labels)) - torch.searchsorted(sorted_labels, sorted_labels)
    return order[rank_in_class.argsort(stable=True)]
