#let report = json(bytes(sys.inputs.document))
#let (ink, soft, rule) = (rgb("#1b2430"), rgb("#55606e"), rgb("#d5dae1"))
#let tones = (
  good: (fill: rgb("#e8f4fa"), edge: rgb("#0072b2")),
  caution: (fill: rgb("#fdf4dd"), edge: rgb("#b97d00")),
  bad: (fill: rgb("#fde9e0"), edge: rgb("#b8400a")),
)

#let (main_family, other_families, spellings) = report
#let own-scripts = regex("[[^\p{Latin}\p{Greek}\p{Cyrillic}\p{Common}]\p{Extended_Pictographic}]")
#let option = regex("--[a-z-]{1,24}")
#let word-of(length) = regex("[\p{Latin}\p{Greek}\p{Cyrillic}0-9_.\\\\]{" + str(length) + ",}")
#let (too-long-for-a-cell, too-long-for-a-line) = (word-of(20), word-of(36))

// A font that one letter needs sets all of that script in the string, or its letters would not join.
#let families(string) = {
  let needed = other_families.keys().filter(name => {
    other_families.at(name).any(character => character in string)
  })
  (..needed.map(name => (name: name, covers: own-scripts)), main_family, ..needed)
}

#set document(title: report.title)
#set text(font: main_family, size: 9pt, fill: ink, top-edge: 0.8em, bottom-edge: -0.2em)
// Without these, a search or a copy finds the letters that were written.
#set text(ligatures: false, cjk-latin-spacing: none)
#set par(leading: 0.35em, spacing: 6pt)
#set block(spacing: 6pt)
#let margin = (x: 46pt, y: 34pt)
#set page(
  paper: "a4",
  margin: margin,
  header: align(center, text(8pt, tones.bad.edge, weight: "bold", report.mark)),
  footer: context align(center, text(7pt, counter(page).display())),
)
#show heading: set block(above: 11pt, below: 6pt)
#show heading.where(level: 1): set text(18pt)
#show heading.where(level: 2): set text(11pt)

#let in-pieces(word) = word.text.clusters().chunks(4).map(array.join).join(h(0.001pt))

#let shown(string, too-long: too-long-for-a-line) = {
  for (character, spelling) in spellings { string = string.replace(character, spelling) }
  // A word wider than its place would run over its neighbours, so it may break between pieces.
  show too-long: in-pieces
  show option: box
  text(font: families(string), string)
}

// In a narrow column even a short word can be too wide. No letter is wider than 8pt.
#let cell(string, width) = {
  let length = calc.max(calc.floor(width / 8pt), 5)
  let unbroken = regex("[[\p{Latin}\p{Greek}\p{Cyrillic}!-~]&&[^-]]{" + str(length) + ",}")
  show unbroken: word => context if measure(word).width > width { in-pieces(word) } else { word }
  shown(string, too-long: too-long-for-a-cell)
}

#let lines(string) = for line in string.split("\n") {
  let right-to-left = line.codepoints().at(0, default: "") == "\u{2067}"
  set text(dir: if right-to-left { rtl } else { ltr })
  block(width: 100%, spacing: 0.35em, if line == "" { v(1em) } else { shown(line) })
}

#let padded(columns) = (x, _) => (
  left: if x == 0 { 0pt } else { 5pt },
  right: if x == columns - 1 { 0pt } else { 5pt },
  y: 3pt,
)

#let drawn(blocks) = for it in blocks {
  if it.kind == "Heading" {
    if it.new_page { pagebreak(weak: true) }
    heading(level: it.level, shown(it.text, too-long: too-long-for-a-cell))
  } else if it.kind == "Paragraph" {
    par(if it.small { text(7.8pt, soft, shown(it.text)) } else { shown(it.text) })
  } else if it.kind == "Banner" {
    let tone = tones.at(it.tone)
    block(
      width: 100%,
      spacing: 9pt,
      fill: tone.fill,
      stroke: (left: 5pt + tone.edge),
      inset: (left: 12pt, rest: 8pt),
      par(text(13pt, weight: "bold", shown(it.title))) + par(shown(it.text)),
    )
  } else if it.kind == "Bullets" {
    list(spacing: 5pt, ..it.items.map(shown))
  } else if it.kind == "Table" {
    set text(7.8pt)
    let widths = it.shares.map(share => share / it.shares.sum() * (210mm - 2 * margin.x) - 5pt)
    table(
      columns: it.shares.map(share => share * 1fr),
      inset: padded(it.header.len()),
      align: (x, y) => (
        (if x < it.text_columns { left } else { right }) + (if y == 0 { bottom } else { top })
      ),
      stroke: (_, y) => (bottom: if y == 0 { 0.7pt + ink } else { 0.4pt + rule }),
      table.header(..it.header.map(name => strong(shown(name)))),
      ..it.rows.map(row => row.zip(widths).map(pair => cell(..pair))).flatten(),
    )
  } else if it.kind == "Facts" {
    set text(7.8pt)
    table(
      columns: (110pt, 1fr),
      inset: padded(2),
      stroke: (_, _) => (top: 0.4pt + rule),
      ..it.pairs.map(((name, fact)) => (strong(shown(name)), lines(fact))).flatten(),
    )
  } else if it.kind == "Figures" {
    grid(
      columns: (1fr, 1fr),
      gutter: 10pt,
      ..it.figures.map(each => block(breakable: false, {
        image(bytes(each.png), width: 100%, alt: each.caption)
        par(text(7.5pt, soft, shown(each.caption)))
      })),
    )
  } else if it.kind == "SignOff" {
    v(22pt)
    grid(
      columns: (1fr,) * it.fields.len(),
      column-gutter: 12pt,
      inset: (top: 4pt),
      stroke: (top: 0.6pt + ink),
      ..it.fields.map(name => text(7.5pt, soft, name)),
    )
  }
}

// What is signed shrinks a little, if that keeps it on one page with the signature.
#let on-one-page(body) = context {
  let (width, height) = (page.width - 2 * margin.x, page.height - 2 * margin.y)
  let widened(factor) = block(width: width / factor, body)
  let fits(factor) = measure(widened(factor)).height * factor <= height
  let factor = (1, 0.96, 0.92, 0.88, 0.84, 0.8).find(fits)
  if factor in (none, 1) { body } else {
    place(top + left, scale(factor * 100%, origin: top + left, widened(factor)))
  }
}

#let signed = report.blocks.position(it => it.kind == "SignOff")
#if signed == none { drawn(report.blocks) } else {
  on-one-page(drawn(report.blocks.slice(0, signed + 1)))
  pagebreak()
  drawn(report.blocks.slice(signed + 1))
}
