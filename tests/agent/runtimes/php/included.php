<?php
Shop\spin('included');
