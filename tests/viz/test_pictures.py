import io

import numpy as np
from matplotlib.image import imread

from tirx_kernels import viz
from tirx_kernels.bench_suite import results


def test_a_swizzle_map_counts_the_turns():
    picture = viz.swizzle_map({"plain": lambda r, c: c, "xor": lambda r, c: c ^ r})
    titles = [axes.get_title("left") for axes in picture.axes]
    assert titles == ["plain: reading chunk 0 takes 8 turns", "xor: reading chunk 0 takes 1 turn"]


def test_one_wrong_element_survives_shrinking():
    wrong = np.zeros((3000, 2000), bool)
    wrong[1234, 567] = True
    picture = viz.error_map(wrong.astype(float), wrong, (128, 128))
    assert picture.axes[0].images[0].get_array().sum() == 1


def test_labels_are_text_not_maths():
    assert viz.ladder({r"$\broken{$": 0.5})._repr_png_().startswith(b"\x89PNG")


def test_the_benchmark_plot_has_a_bar_for_each_case_and_mean():
    run = results.recorded()
    bars = viz.benchmark(run).axes[0].patches
    assert len(bars) == len(results.by_case(run)) + len(run["benchmarks"])


def test_a_ladder_tells_a_lessons_kernel_from_the_librarys_and_the_vendors():
    names = ["your matmul_fp8", "tirx_kernels gemm_fp8", "cuBLAS FP8, one scale", "sorted PyTorch"]
    bars = viz.ladder(dict.fromkeys(names, 1.0)).axes[0].patches
    own, library, cublas, pytorch = (bar.get_facecolor() for bar in bars)
    assert len({own, library, cublas}) == 3 and cublas == pytorch


def test_a_title_wider_than_its_figure_is_not_cut_off():
    png = viz.fragment(lambda row, col: (row, col), (8, 4), "a long title " * 5)._repr_png_()
    pixels = imread(io.BytesIO(png))
    assert (pixels[:5] == 1).all() and (pixels[:, :5] == 1).all() and (pixels[:, -5:] == 1).all()


def test_the_capstones_peers_have_the_vendors_colour():
    names = ["cuBLAS", "torch.compile", "Hugging Face, eager", "heat_warps"]
    bars = viz.ladder(dict.fromkeys(names, 1.0)).axes[0].patches
    *peers, own = (bar.get_facecolor() for bar in bars)
    assert len(set(peers)) == 1 and own not in peers
