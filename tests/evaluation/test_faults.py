"""Each fault is found, and counts only where the reference shows that it is one."""

import pytest

from seqtrain.text.faults import confirmed_faults


@pytest.mark.parametrize(
    ("source", "translation", "reference", "faults"),
    [
        ("Yes", "Ein Y Y Y Y", "Ja", "loops"),
        ("42", "42222222.", "42", "loops lost_numbers"),
        ("the area", "in dem Gebiet von dem Gebiet von dem Gebiet von", "das Gebiet", "loops"),
        ("thanks", "谢谢你谢谢你谢谢你谢谢你", "谢谢你", "loops"),
        ("no no no no", "nein nein nein nein", "nein", ""),
        ("laughter", "ha ha ha ha", "hi hi hi hi", ""),
        ("very good", "sehr, sehr gut........", "sehr gut", ""),
        ("ten thousand", "10000", "zehntausend", ""),
        ("Hello", " ", "Hallo", "empty_lines"),
        ("Hello", "", "", ""),
        ("", "", "Hallo", ""),
        ("Good day", "good  day", "Guten Tag", "copied_lines"),
        ("Berlin", "Berlin", "Berlin", ""),
        ("1.5", "1.5", "1,5", ""),
        ("room 4721", "Raum 426", "Raum 4721", "lost_numbers"),
        ("7 by 7", "7 mal", "7 mal 7", "lost_numbers"),
        ("3 dogs", "Hunde", "drei Hunde", ""),
        ("3 dogs, 12 cats", "3 Hunde, Katzen", "drei Hunde, 12 Katzen", "lost_numbers"),
        ("1,250,000.5 m", "1 250 000,5 Meter", "1.250.000,5 Meter", ""),
        ("in 2010 100 came", "2010, 100 kamen", "2010 kamen 100", ""),
        ("page 25", "صفحة ٢٥", "الصفحة 25", ""),
        ("page 25", "صفحة ٢٦", "الصفحة ٢٥", "lost_numbers"),
        ("user %(login)s", "Nutzer %(in)s", "Nutzer %(login)s", "lost_placeholders"),
        ("%s of %s", "%s von", "%s von %s", "lost_placeholders"),
        ("%s has %d", "%2$d hat %1$s", "%s hat %d", ""),
        ("got %5.2f", "hat", "hat %5.2f", "lost_placeholders"),
        ("hi {name}", "hallo {Name}", "hallo {name}", "lost_placeholders"),
        ("hi {{ name }}", "hallo { name }", "hallo {{ name }}", "lost_placeholders"),
        ("in $HOME", "in $HEIM", "im $HOME", "lost_placeholders"),
        ("file %1", "Datei", "Datei %1", "lost_placeholders"),
        ("5% of it", "5 Prozent davon", "5% davon", ""),
        ("<h1>Hi</h1>", "<h1>Hallo", "<h1>Hallo</h1>", "lost_tags"),
        ('<a href="x">go</a>', '<a href="y">los</a>', '<a href="x">los</a>', "lost_tags"),
        ("open <file>", "öffne <Datei>", "<Datei> öffnen", ""),
        ("a < b > c", "a kleiner b", "a < b > c", ""),
    ],
)
def test_faults(source, translation, reference, faults):
    assert confirmed_faults(source, translation, reference) == faults.split()
