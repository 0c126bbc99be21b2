"""The page's style sheet. The palette is after Okabe and Ito's, which colour-blind readers can tell apart."""

STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2230; --soft: #5d6778;
  --rule: #e3e6ec; --missed: #fde3e0; --wrong: #dcebfb; --warn: #fff6dd; --blue: #0072b2; }
@media screen and (prefers-color-scheme: dark) {
  :root { --page: #12161d; --card: #1b212b; --ink: #e6e9ef; --soft: #9aa5b6; --rule: #2d3543;
    --missed: #5a2a27; --wrong: #1f3f63; --warn: #3a3114; --blue: #3d9be0; }
}
.c0 { color: var(--blue) } .c1 { color: #e08a00 } .c2 { color: #009e73 } .c3 { color: #cc79a7 }
.c4 { color: #56b4e9 } .c5 { color: #d55e00 } .c6 { color: #8a6fd1 } .c7 { color: #84909f }
* { box-sizing: border-box; }
body { max-width: 1120px; margin: 0 auto; padding: 28px 24px 40px; background: var(--page); color: var(--ink);
  font: 15px/1.45 Inter, system-ui, "Segoe UI", sans-serif; overflow-wrap: anywhere; }
header { margin-bottom: 18px; }
h1 { margin: 0; font-size: 28px; letter-spacing: -.02em; }
h2 { margin: 26px 0 10px; font-size: 18px; letter-spacing: -.01em; }
h3 { margin: 0; font-size: 15px; }
h1, h2, h3, b, strong { font-weight: 600; }
p { margin: 0; }
footer { margin-top: 32px; }
.note, summary, .legend, .tile span, thead th { color: var(--soft); font-size: 13px; font-weight: 400; }
section > .note, .card > .note { margin: 10px 0 0; }
section > .note + .card, .card + .card, details > .card { margin-top: 12px; }
.card { margin: 0; padding: 14px 18px; background: var(--card); border: 1px solid var(--rule);
  border-radius: 10px; break-inside: avoid; min-width: 0; }
.tiles, .charts, .pair, .columns { display: grid; gap: 12px; }
.tiles { grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)); }
.charts, .pair { grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); }
.columns { grid-template-columns: repeat(auto-fit, minmax(min(280px, 100%), 1fr)); margin: 12px 0; }
.tiles > .card, .charts > .card, .pair > .card, .columns > .card { margin: 0; }
.tile > * { display: block; }
.tile strong { font-size: 27px; letter-spacing: -.02em; }
.attention { margin-top: 12px; padding: 10px 16px; background: var(--warn); border-left: 4px solid #e0a100;
  border-radius: 6px; font-size: 14px; white-space: pre-wrap; }
figcaption { display: flex; flex-wrap: wrap; gap: 0 10px; align-items: baseline; margin-bottom: 6px; }
svg { display: block; width: 100%; overflow: visible; }
svg text { fill: var(--soft); font-size: 12px; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; }
polyline.dashed { stroke-dasharray: 5 4; stroke-width: 1.5; }
circle { fill: currentColor; stroke: transparent; stroke-width: 9; }
circle.quiet { fill: transparent; }
circle:hover { stroke: currentColor; stroke-width: 4; fill: currentColor; }
circle.ring { fill: none; stroke: currentColor; stroke-width: 1.5; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; }
.legend b { color: var(--ink); }
.key i { display: inline-block; margin-right: 6px; }
.dot { width: 10px; height: 10px; border-radius: 50%; background: currentColor; }
.stroke { width: 18px; border-top: 2px solid; vertical-align: middle; }
.stroke.dashed { border-top-style: dashed; }
.bar { display: flex; gap: 2px; height: 20px; margin: 8px 0; border-radius: 5px; overflow: hidden; }
.bar i { min-width: 2px; background: currentColor; }
.bar i, .dot, del, ins { print-color-adjust: exact; }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: 14px; }
th, td { padding: 6px 0 6px 16px; text-align: left; vertical-align: baseline; font-weight: 400; }
th:first-child { padding-left: 0; }
tbody tr + tr, thead + tbody tr { border-top: 1px solid var(--rule); }
.figures { overflow-wrap: normal; }
.figures td, .figures th + th { text-align: right; font-variant-numeric: tabular-nums; }
.facts { table-layout: fixed; }
.facts th:first-child { width: min(220px, 30vw); color: var(--soft); }
.pair .facts th:first-child { width: 150px; }
summary { margin-top: 8px; cursor: pointer; }
.clips { margin: 8px 0 0; padding: 0; list-style: none; }
.clips li { display: grid; grid-template-columns: 44px 1fr minmax(0, 250px); gap: 3px 12px;
  align-items: baseline; padding: 9px 0; border-top: 1px solid var(--rule); }
.clips p { text-align: left; }
.about { text-align: right; }
del, ins { padding: 1px 3px; border-radius: 4px; text-decoration: none; color: var(--ink); }
del { background: var(--missed); }
ins { background: var(--wrong); }
del b, ins b { text-decoration: underline; text-underline-offset: 3px; }
@media (max-width: 640px) {
  body { padding: 16px 12px; }
  .clips li { grid-template-columns: 44px 1fr; }
  .about { grid-column: 2; order: 1; text-align: left; }
}
"""
