import html
import json

from ldpaudit.report.pages import render_html
from tests.clients.running import in_chromium
from tests.report import audits

# The report runs no script, so a page around it measures it. Frames also give a phone's width,
# which is less than a Chromium window can have.
MEASURE = """<pre id="result"></pre><script>
onload = () => {
  result.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, root = page.documentElement;
    page.querySelectorAll("details").forEach(part => part.open = true);
    const word = page.querySelector(".verdict .word"), box = word.getBoundingClientRect();
    return {
      overflow: root.scrollWidth - root.clientWidth,
      verdict: word.innerText,
      visible: page.elementFromPoint(box.x + 5, box.y + box.height / 2) === word,
      title: page.querySelector("h1").innerText,
      active: page.querySelectorAll("script, img, link, iframe").length,
      drawn: [...page.querySelectorAll("figure svg")].every(svg => svg.clientHeight > 5),
    };
  }));
};
</script>"""


def test_the_page_fits_a_phone_and_a_desktop(tmp_path):
    result = audits.advised(audits.awkward_audit())
    source = html.escape(render_html(result))
    frames = [f'<iframe width={w} height=700 srcdoc="{source}"></iframe>' for w in (360, 1280)]
    page = tmp_path / "frames.html"
    page.write_text(f'<meta charset="utf-8">{"".join(frames)}{MEASURE}', encoding="utf-8")
    measured = in_chromium(page.as_uri(), tmp_path)
    expected = {
        "overflow": 0,
        "verdict": "Verdict: fail",
        "visible": True,
        "title": result.title,
        "active": 0,
        "drawn": True,
    }
    assert json.loads(html.unescape(measured)) == [expected, expected]
