import numpy as np
import pytest
import torch
from scipy import ndimage

from hushgrad.accounting import Reserve
from hushgrad.data import Population
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.scatter.transform import scattering, unit_length
from hushgrad.tasks.scatter.whitening import learn_whitening


def responses(plane, width, frequency, radius, angles):
    for angle in np.arange(angles) * np.pi / angles:
        y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
        turned = (x + 1j * y) * np.exp(-1j * angle)
        envelope = np.exp(-((turned.real / width) ** 2 + (turned.imag / (2 * width)) ** 2) / 2)
        wave = np.exp(1j * frequency * turned.real)
        wavelet = envelope * (wave - np.average(wave, weights=envelope)) / envelope.sum()
        real, imaginary = (ndimage.correlate(plane, part, mode="nearest") for part in (wavelet.real, wavelet.imag))
        yield real - real.clip(-1e-5, 1e-5) + 1j * (imaginary - imaginary.clip(-1e-5, 1e-5))


def cells(plane):
    y, x = (np.indices(plane.shape) + 0.5) / len(plane) * 7 - 0.5
    windows = (np.exp(-((y - row) ** 2 + (x - column) ** 2) / (2 * 0.5**2)) for row, column in np.ndindex(7, 7))
    return np.array([np.average(plane, weights=window) for window in windows])


def family(planes):
    energies = np.array([cells(plane) for plane in planes])
    roots = energies**0.5 / (energies.mean(0) + energies.mean() / 10 + 1e-4) ** 0.25
    return (roots - 0.7 * roots.mean(0)) / (np.sqrt(np.mean(roots**2)) + 0.02)


def directly(image):
    def coarse(plane):
        return [abs(each)[::2, ::2] for each in responses(plane, 1.6, 3 * np.pi / 8, 5, 8)]

    grey = image.mean(0)
    colours = [plane - grey for plane in image[1:]]
    fine = list(responses(grey, 0.8, 3 * np.pi / 4, 2, 8))
    edges = [abs(each) ** 0.5 for each in fine]
    halved = [edge.reshape(14, 2, 14, 2).mean((1, 3)) for edge in edges]
    families = [
        [np.maximum(sign * part, 0) for sign in (1, -1) for each in fine for part in (each.real, each.imag)],
        coarse(grey),
        [abs(each) for edge in halved for each in responses(edge, 0.8, np.pi / 2, 2, 4)],
        [abs(each) for edge in edges[::2] for each in responses(edge, 0.8, 3 * np.pi / 4, 2, 4)],
        [each for colour in colours for each in coarse(colour)],
    ]
    features = np.vstack([cells(grey), *(2 * cells(each) for each in colours), *map(family, filter(None, families))])
    features -= 0.6 * features.mean(1, keepdims=True)
    return features / np.linalg.norm(features)


# Releases hold no filters, so this also pins what they predict.
@pytest.mark.parametrize("planes", [1, 3])
def test_each_image_has_the_features_of_a_direct_computation_whatever_is_beside_it(planes):
    image = np.random.default_rng(0).normal(size=(planes, 28, 28)) * np.linspace(0, 1, 28)
    batch = torch.tensor(np.stack([np.full_like(image, np.nan), image, 1e9 * image])).float()
    np.testing.assert_allclose(scattering(batch)[1], directly(image), atol=1e-6)


def test_round_off_in_a_flat_image_is_not_taken_for_texture():
    features = scattering(torch.full((1, 3, 40, 33), 1.3))[0]
    assert features[0].norm() > 0.999


def test_a_larger_copy_of_an_image_has_nearly_its_features():
    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(torch.randn(2, 1, 10, 10), (90, 60), mode="bicubic")
    small, large = (scattering(each).flatten(1) for each in (images[..., 1::3, :], images))
    assert torch.cdist(small, large).diag().max() < torch.cdist(small, large).flip(0).diag().min() / 3


def correlated(rows=300):
    """Features of 32 channels with a common mean, and most of their variance in one direction."""
    torch.manual_seed(0)
    mean, direction = unit_length(torch.randn(2, 32, 49))
    return unit_length(mean + torch.randn(rows, 1, 1) * direction / 2 + torch.randn(rows, 32, 49) / 100)


def queries_on(features, noise_multiplier):
    reserve = Reserve(purpose="preprocessing", share=0.06, noise_multiplier=noise_multiplier)
    return Queries(Population((features,), None, 1), reserve, len(features), insecure_seed=0)


def test_whitening_centres_the_features_and_weakens_their_strongest_direction():
    def strongest(rows):
        centred = unit_length(rows - rows.mean(0)).flatten(1)
        return torch.linalg.eigvalsh(centred @ centred.T)[-1] / len(rows)

    features = correlated()
    queries = queries_on(features, 1e-3)
    whitening = learn_whitening(features, queries)
    assert queries.left == pytest.approx(0)
    torch.testing.assert_close(whitening.mean, features.mean(0), atol=1e-4, rtol=0)
    assert strongest(features) > 0.3
    assert strongest(whitening(features)) < 0.05


def test_answers_that_are_all_noise_leave_the_features_nearly_as_they_were():
    features = correlated(50)
    whitened = learn_whitening(features, queries_on(features, 1e3))(features)
    assert (whitened @ whitened.T - features.flatten(1) @ features.flatten(1).T).abs().max() < 0.1


def test_whitening_learns_from_the_answers_and_from_nothing_else(monkeypatch):
    monkeypatch.setattr(Queries, "_noised", lambda _, total, *__: torch.arange(total.numel()).view_as(total).cos() * 9)
    first, second = (learn_whitening(each, queries_on(each, 0.01)).state_dict() for each in correlated(40).split(20))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
