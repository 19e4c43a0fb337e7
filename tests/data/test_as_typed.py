from ldpaudit.data.loading import labelled_rows
from ldpaudit.data.tables import as_table


def test_a_file_remembers_its_cells_as_typed_and_their_lines(tmp_path):
    path = tmp_path / "test.csv"
    path.write_text('y,sex,pay\n,Male,1\n1, Male ,"1,200.5"\n,,\n0, Female,#DIV/0!\n')
    table = labelled_rows(as_table(path, "test"), "y", "test", may_be_empty=False)
    assert table.frame[["sex", "pay"]].to_numpy().tolist() == [["Male", "1200.5"], ["Female", ""]]
    assert table.as_typed("sex").tolist() == [" Male ", " Female"]
    assert table.as_typed("pay").tolist() == ["1,200.5", "#DIV/0!"]
    assert [table.place(0), table.place(1)] == ["line 3", "line 5"]
