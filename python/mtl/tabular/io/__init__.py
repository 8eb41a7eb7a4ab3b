"""Reading and writing table files."""

from mtl.tabular.io.archives import ScratchDirectory, expand_paths, unpack_files
from mtl.tabular.io.options import FileLayout, LayoutOptions, ReadOptions
from mtl.tabular.io.reader import FileTable, concat_files, open_files, read
from mtl.tabular.io.writer import check_output, is_text_output, write_result, write_table
