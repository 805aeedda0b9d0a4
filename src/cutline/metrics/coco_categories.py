"""The 80 COCO object categories, and their synonyms in captions."""

from functools import cache

# Each line is a category and its synonyms. The list is Cutline's own, and model-written.
_CATEGORIES = """
person: man, woman, boy, girl, people, child, kid, guy, lady, player, baby, toddler, couple, crowd, someone,
    somebody, skier, surfer, snowboarder, skateboarder, skater, rider, batter, catcher, pitcher, umpire,
    worker, family, adult, teenager, teen, infant, gentleman, male, female, human, mother, father, chef,
    cyclist, bicyclist, biker, motorcyclist, driver, passenger, pedestrian, tourist, traveler, spectator,
    athlete, student, officer, policeman, soldier, firefighter, fireman, businessman, bride, groom, cowboy,
    jockey, vendor, customer, shopper, hiker, climber, swimmer
bicycle: bike
car: automobile, taxi, cab, sedan, suv, van, minivan, jeep, limousine
motorcycle: motorbike, motor bike, motor cycle, dirt bike, moped, scooter
airplane: plane, aeroplane, air plane, aircraft, jet, jetliner, airliner, biplane, seaplane
bus: minibus
train: locomotive, tram, trolley, streetcar, train car, rail car, subway car
truck: pickup, lorry, firetruck, fire engine
boat: ship, sailboat, motorboat, speedboat, rowboat, tugboat, yacht, canoe, kayak, ferry, barge
traffic light: traffic signal, stop light, stoplight
fire hydrant: hydrant
stop sign
parking meter
bench
bird: duck, goose, swan, seagull, gull, pigeon, parrot, owl, eagle, hawk, pelican, heron, sparrow, crow,
    ostrich, peacock, flamingo, penguin, hummingbird, rooster, hen
cat: kitten, kitty, tabby
dog: puppy, pup, doggy, poodle, terrier, retriever, labrador, bulldog, beagle, collie, pug, husky, greyhound
horse: pony, foal, colt, mare, stallion
sheep: lamb, ram, ewe
cow: cattle, calf, bull, ox, heifer
elephant
bear: panda, grizzly
zebra
giraffe
backpack: back pack, rucksack, knapsack
umbrella: parasol
handbag: hand bag, purse
tie: necktie, bowtie
suitcase: suit case, luggage, baggage
frisbee: flying disc
skis: ski
snowboard: snow board
sports ball: ball
kite
baseball bat: bat
baseball glove: mitt
skateboard: skate board
surfboard: surf board
tennis racket: racket, racquet
bottle
wine glass: wineglass
cup: mug, teacup
fork
knife
spoon
bowl
banana
apple
sandwich: burger, hamburger, cheeseburger
orange: tangerine
broccoli
carrot
hot dog: hotdog, chili dog, corn dog
pizza
donut: doughnut
cake: cupcake, cheesecake
chair: armchair, stool, recliner
couch: sofa, loveseat, futon
potted plant: houseplant, house plant
bed
dining table: table, desk
toilet: urinal, commode, toilet bowl
tv: television, monitor
laptop: laptop computer, notebook computer, macbook
mouse
remote: remote control, controller
keyboard
cell phone: phone, cellphone, smartphone, telephone, iphone
microwave: microwave oven
oven: stove, stovetop, toaster oven
toaster
sink
refrigerator: fridge, freezer
book
clock
vase
scissors
teddy bear: teddy, teddybear, stuffed bear, toy bear
hair drier: hair dryer, hairdryer, blow dryer
toothbrush: tooth brush
"""
# Phrases in which an object's name means something else.
_NON_OBJECT_PHRASES = """
couple of, family of, family room, dvd player, cd player, record player, pitcher of,
water pitcher, baby carrot, train station, train track, bus stop, bus station, ski slope, ski lift, ski pole,
ski resort, jet ski, bike lane, toilet paper, mouse pad, orange juice, ball park, ball game, remote area
"""
# Before an animal or a vehicle, these words are modifiers and do not refer to a person.
_QUALIFIERS = ("baby", "adult", "mother", "male", "female", "passenger")
_QUALIFIED_CATEGORIES = (
    "bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe",
    "airplane", "train", "bus", "car", "boat",
)  # fmt: skip
_WORDS_BEFORE_FRUIT = {"an", "the", "one", "sliced", "peeled", "ripe", "half"}
_WORDS_AFTER_FRUIT = {
    ";", "on", "in", "with", "is", "sits", "sitting", "next", "near", "slice", "slices", "a", "an",
}  # fmt: skip
_COLORS = {"white", "black", "red", "yellow", "green", "blue", "brown", "gray", "grey", "purple", "pink"}
_IRREGULAR_PLURALS = {
    "child": "children", "mouse": "mice", "goose": "geese", "ox": "oxen", "knife": "knives", "calf": "calves"
}  # fmt: skip


def find_object_mentions(line: str) -> list[str]:
    """Return the category of each object mention in a tokenized line. Two-word names take precedence."""
    names, first_words = _build_name_index()
    words = line.lower().replace("-", " ").split()
    mentions = []
    consumed_index = -1
    for index in [index for index, word in enumerate(words) if word in first_words]:
        if index == consumed_index:
            continue
        name = " ".join(words[index : index + 2])
        if name in names:
            consumed_index = index + 1
        else:
            name = words[index]
        if name == "orange" and not _is_fruit(words, index):
            continue
        if category := names.get(name):
            mentions.append(category)
    return mentions


def get_category(label: str) -> str:
    """Return the category that `label` is a synonym of, or `label` itself if it is unknown."""
    return _build_name_index()[0].get(label.lower()) or label


@cache
def get_category_synonyms() -> dict[str, list[str]]:
    """Return the singular names of each category, starting with the category name."""
    lines = _CATEGORIES.replace(",\n", ",").strip().splitlines()
    synonym_lists = (list(map(str.strip, line.replace(":", ",").split(","))) for line in lines)
    return {synonyms[0]: synonyms for synonyms in synonym_lists}


@cache
def list_category_names(category: str) -> list[str]:
    """Return the singular and plural names of `category`."""
    return [name for name, name_category in _build_name_index()[0].items() if name_category == category]


def _is_fruit(words: list[str], index: int) -> bool:
    """Return whether "orange" at `words[index]` is a noun. In most captions it is a color."""
    before = words[index - 1] if index else ""
    after = words[index + 1 : index + 3]
    if after[:1] == ["and"]:
        return before in _WORDS_BEFORE_FRUIT and not _COLORS.intersection(after)
    return before in _WORDS_BEFORE_FRUIT and (not after or after[0] in _WORDS_AFTER_FRUIT)


@cache
def _build_name_index() -> tuple[dict[str, str | None], frozenset[str]]:
    """Return the category of each name (None for non-object phrases), and the set of their first words."""
    singular: dict[str, str | None] = {
        name: category for category, names in get_category_synonyms().items() for name in names
    }
    qualified = [(name, category) for name, category in singular.items() if category in _QUALIFIED_CATEGORIES]
    singular |= {
        f"{word} {name}": category for word in _QUALIFIERS for name, category in qualified if " " not in name
    }
    singular |= dict.fromkeys(map(str.strip, _NON_OBJECT_PHRASES.split(",")))
    names = singular | {_pluralize_name(name): category for name, category in singular.items()}
    return names, frozenset(name.split()[0] for name in names)


def _pluralize_name(name: str) -> str:
    head, space, word = name.rpartition(" ")
    if word in _IRREGULAR_PLURALS:
        return head + space + _IRREGULAR_PLURALS[word]
    if word.endswith("man") and word != "human":
        return name[:-3] + "men"
    if word.endswith("y") and word[-2] not in "aeiou":
        return name[:-1] + "ies"
    return name + ("es" if word.endswith(("s", "ch", "sh")) else "s")
