.. Written by `make -C benchmarks docs`.

==========  ====================  ======================
Case        With                  Commits/s
==========  ====================  ======================
1 writer    no triggers           4,430 (4,240–4,580)
1 writer    triggers              3,730 (3,550–3,740)
1 writer    triggers and a relay  3,160 (2,780–3,470)
16 writers  no triggers           14,700 (13,700–16,000)
16 writers  triggers              10,500 (10,000–10,700)
16 writers  triggers and a relay  7,240 (6,910–7,790)
==========  ====================  ======================
